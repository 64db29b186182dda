"""The `houghnet` command. Each one imports what it needs when it runs, so that help is quick."""
