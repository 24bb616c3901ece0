"""Reading episode files, and the tables, scores and pictures that are made from them."""
