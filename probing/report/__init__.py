"""Figures, tables, stored files and the HTML reports."""
