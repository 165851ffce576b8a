"""Running hearthd for years: systemd, the administrator's commands, and workers."""
