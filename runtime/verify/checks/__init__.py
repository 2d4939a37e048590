"""The checks of one recorded call, one to a file. Each `CHECK` here is found by itself."""
