"""What the commands return: frozen records that import no engine."""
