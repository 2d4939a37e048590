"""Inside a compared program: records or checks the gradients and updates of each step."""
