"""New feedback, checked against its neighbours among the accepted rows. No model is asked."""
