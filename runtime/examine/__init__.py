"""What a worker of `gradlint test` does for one Function."""
