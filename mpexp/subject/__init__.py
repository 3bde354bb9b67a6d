"""A Keras model as the engine's `Subject`: building both sides, training them, capturing a pass and replaying it."""
