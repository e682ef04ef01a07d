//! The formats that are recognised unaided.

pub struct Known {
    /// What `--log-format` takes and the report shows. Several layouts may share one.
    pub name: &'static str,
    pub layout: &'static [&'static str],
}

// `$unquoted` is any run of fields with no quote in it, such as the size and a duration.
const CLIENT: &str = "$remote_addr $remote_ident $remote_user ";
const REQUEST: &str = r#"[$time_local] "$request" $status "#;
const AGENT: &str = r#"$unquoted"$http_referer" "$http_user_agent" "#;
const FORWARDED_LAST: &str = r#"$unquoted"$http_x_forwarded_for" "#;
const FORWARDED_FIRST: &str = "$http_x_forwarded_for ";
const HOST: &str = "$host ";
const MORE: &str = "...";

const ALB: &str = concat!(
    "$type $time_iso8601 $elb $remote_addr:$remote_port $target $request_time $target_time $response_time $status ",
    "$target_status $request_length $bytes_sent ",
    r#""$request_method $scheme://$host$request_uri $server_protocol" "$http_user_agent" "#,
);
const ENVOY_REQUEST: &str = r#"[$time_iso8601] "$request" $status $flags "#;
const ENVOY_HEADERS: &str = concat!(
    r#"$request_length $bytes_sent $request_time $service_time "$http_x_forwarded_for" "#,
    r#""$http_user_agent" "$http_x_request_id" "$host" "$upstream""#,
);

/// Of those that fit a line, the one that accounts for most of it is taken.
pub const KNOWN: &[Known] = &[
    Known { name: "common", layout: &[CLIENT, REQUEST, MORE] },
    Known { name: "combined", layout: &[CLIENT, REQUEST, AGENT, MORE] },
    Known { name: "nginx-main", layout: &[CLIENT, REQUEST, AGENT, FORWARDED_LAST, MORE] },
    Known { name: "forwarded-first", layout: &[FORWARDED_FIRST, CLIENT, REQUEST, MORE] },
    Known { name: "forwarded-first", layout: &[FORWARDED_FIRST, CLIENT, REQUEST, AGENT, MORE] },
    Known { name: "vhost", layout: &[HOST, CLIENT, REQUEST, MORE] },
    Known { name: "vhost", layout: &[HOST, CLIENT, REQUEST, AGENT, MORE] },
    Known { name: "vhost", layout: &[HOST, CLIENT, REQUEST, AGENT, FORWARDED_LAST, MORE] },
    Known {
        name: "apisix",
        layout: &[CLIENT, r#"[$time_local] $http_host "$request" $status "#, AGENT, MORE],
    },
    Known {
        name: "ingress-nginx",
        layout: &[CLIENT, REQUEST, AGENT, "$request_length $request_time [$service] ", MORE],
    },
    Known {
        name: "traefik",
        layout: &[CLIENT, REQUEST, AGENT, r#"$connection "$router" $server ${request_time}ms"#],
    },
    // The first time is when the response was sent. Only old logs lack the request's own.
    Known { name: "aws-alb", layout: &[ALB, MORE] },
    Known {
        name: "aws-alb",
        layout: &[
            ALB,
            r#"$cipher $tls $group "$trace" "$sni" "$certificate" $priority $request_creation_time "#,
            MORE,
        ],
    },
    // Envoy does not escape quotes. With `MORE`, a client could shift the fields with its own.
    Known { name: "envoy", layout: &[ENVOY_REQUEST, ENVOY_HEADERS] },
    Known {
        name: "istio",
        layout: &[
            ENVOY_REQUEST,
            r#"$details $termination "$failure" "#,
            ENVOY_HEADERS,
            " $cluster $source $destination $remote_addr $sni $route",
        ],
    },
    Known {
        name: "haproxy",
        layout: &[
            "$remote_addr:$remote_port [$time_local] $frontend $backend $timers $status ",
            r#"$unquoted"$request" "#,
            MORE,
        ],
    },
];
