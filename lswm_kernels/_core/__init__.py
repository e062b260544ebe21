"""What the two operators share above the runtime."""
