"""What other libraries lack or get wrong: every patch of them, and every use of their private names."""
