"""`gradlint test`: from targets to modules, and the workers that import and run them."""
