"""The caller's side of rollouts: it orders them, joins the workers' parts and delivers them."""
