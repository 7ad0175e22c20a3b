"""Chooses a policy and the devices' shares, by predicted time and within memory."""
