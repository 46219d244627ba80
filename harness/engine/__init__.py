"""The controller's side: it runs jobs on crews and gives each a verdict, whatever workload they come from."""
