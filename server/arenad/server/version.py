"""The one place that has the version. The build reads it from here, so source that is not installed knows it too."""

VERSION = "0.1.0"
