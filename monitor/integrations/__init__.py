"""One module for each training stack. None is imported unless its stack is used."""
