"""The policy for padding: ops run on the rows that can change a result, which are gathered side by side."""
