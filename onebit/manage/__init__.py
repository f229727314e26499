"""Looking after an installation: the doctor, units and launchers, imports, models and disk space."""
