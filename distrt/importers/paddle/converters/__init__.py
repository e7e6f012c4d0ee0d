"""What each Paddle operator means, under its PIR name. A parameter is named as in Paddle."""
