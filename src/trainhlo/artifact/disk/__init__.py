"""Files and folders, whatever they hold: atomic writes, checked reads and mapped memory."""
