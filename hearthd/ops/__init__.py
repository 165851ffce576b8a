"""What a long-running service needs: systemd, metrics and giving memory back."""
