"""Events, settings, the SQL store, import and export, and the simulator."""
