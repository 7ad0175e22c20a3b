"""What other libraries lack or get wrong: every patch of Ray and ggml, and every use of their private names."""
