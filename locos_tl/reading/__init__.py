"""Rows from users' files, tables and data sets, whatever they are rows of."""
