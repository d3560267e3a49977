"""Takes a serve command through the installed engine, on faked cards and without weights."""
