"""Messages to tokens, and tokens to text, reasoning and tool calls."""
