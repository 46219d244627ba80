"""Every private name of torch and pytest that the engine relies on, a module for each."""
