"""Speech in and out. Only a request that needs it imports this."""
