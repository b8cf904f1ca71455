"""The state that replicas share, through etcd."""
