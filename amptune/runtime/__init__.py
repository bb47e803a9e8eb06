"""What runs inside the user's real training: fp32 regions and the guard."""
