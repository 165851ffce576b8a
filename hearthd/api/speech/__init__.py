"""Speech for apps, for the page and for Home Assistant."""
