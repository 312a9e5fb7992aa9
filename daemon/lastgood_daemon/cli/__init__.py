"""One module per command. Each has `add_arguments` and `main`, and is imported only when it is used."""
