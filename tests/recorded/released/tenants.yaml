acme: {keys: [acme-key]}
bolt: {keys: [bolt-key]}
