"""Files to text, passages and search. The heavy work runs in helper processes."""
