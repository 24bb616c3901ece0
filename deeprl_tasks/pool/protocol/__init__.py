"""All that both sides know: the messages, the buffers, and how values are laid out, checked and encoded."""
