# A shop behind a load balancer. `weir check examples/policy.yaml` says what it allows.

# For one limit across several gateways:
# store:
#   redis_env: REDIS_URL
#   instances: 5

client_ip:
  trusted_proxies: [10.0.0.0/8]

exempt:
  paths: [/healthz]

rules:
  - name: checkout
    paths: &core [/checkout, "/orders/{id}"]
    key: user or ip
    limits: [10/s, 1000/h]

  - name: everything-else
    except: *core
    key: user or ip
    limits: [100/min]

  - name: login
    paths: [/login]
    methods: [POST]
    limits: [5/15min]
    count_statuses: [401, 403]
    ban: 1h

  - name: export
    paths: ["/export/{*rest}"]
    store: memory
    concurrency: { max: 2, total: 6, queue: 16, max_wait: 2s }

  - name: reports
    paths: ["/reports/{*rest}"]
    breaker: { failure_rate: 0.5, min_calls: 20, open_for: 5s, timeout: 10s }
