"""The admission policy. This package uses no request, setting or model."""
