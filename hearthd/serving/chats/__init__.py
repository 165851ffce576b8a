"""The page's chats, which are stored on the server."""
