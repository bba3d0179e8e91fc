"""These packages put oarlock under other libraries' training loops."""
