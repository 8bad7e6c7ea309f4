"""`bayplan top`: `reading` asks the nodes, `data` adds the totals, and `view` draws them."""
