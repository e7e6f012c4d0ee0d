"""Import a live `paddle.nn.Layer`. Only this part of the importer needs Paddle."""
