"""What a service needs: systemd and metrics."""
