"""Keys and their usage, as stored and as the owner manages them. `auth.py` enforces them."""
