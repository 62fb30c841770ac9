"""The studies behind docs/results.md, and the tables and the figure that are made from them."""
