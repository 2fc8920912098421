"""The VirTex family: a backbone with a transformer that predicts its captions."""
