"""Files, tables and terminals: how data comes in and how results go out."""
