"""The parts behind `service.client.Client`."""
