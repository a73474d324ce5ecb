"""The machinery behind the scripts. docs/architecture.md says what each folder does."""

VERSION = "0.5.0"
