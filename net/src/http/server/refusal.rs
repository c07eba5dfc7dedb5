//! The answers that the server gives in the service's stead.

use hyper::header::HeaderValue;
use hyper::{Response, StatusCode};

pub(super) struct Refusal {
    status: StatusCode,
    /// What a gRPC request gets instead, if gRPC has a code for it.
    grpc_status: Option<&'static str>,
    why: &'static str,
}

pub(super) const LATE: Refusal = Refusal {
    status: StatusCode::GATEWAY_TIMEOUT,
    grpc_status: Some("4"),
    why: "the deadline passed",
};

pub(super) const CANCELLED: Refusal = Refusal {
    status: StatusCode::SERVICE_UNAVAILABLE,
    grpc_status: Some("14"),
    why: "the request was cancelled",
};

pub(super) const OVERLOADED: Refusal = Refusal {
    status: StatusCode::SERVICE_UNAVAILABLE,
    grpc_status: Some("14"),
    why: "the server is overloaded: try again later",
};

pub(super) const FAILED: Refusal = Refusal {
    status: StatusCode::INTERNAL_SERVER_ERROR,
    grpc_status: Some("13"),
    why: "the service failed",
};

pub(super) const BAD_BUDGET: Refusal = Refusal {
    status: StatusCode::BAD_REQUEST,
    grpc_status: None,
    why: "grpc-timeout is malformed: give it once, as 1 to 8 digits and one of H, M, S, m, u, n",
};

pub(super) const BAD_HOST: Refusal = Refusal {
    status: StatusCode::BAD_REQUEST,
    grpc_status: None,
    why: "the host is missing, repeated or malformed: give it once, as HOST or HOST:PORT",
};

pub(super) const UNKNOWN_CODING: Refusal = Refusal {
    status: StatusCode::NOT_IMPLEMENTED,
    grpc_status: None,
    why: "the transfer coding is not supported: use chunked alone",
};

impl Refusal {
    #[cold]
    pub(super) fn response(&self, is_grpc: bool) -> Response<&'static str> {
        let grpc_status = self.grpc_status.filter(|_| is_grpc);
        let mut response = Response::new(if grpc_status.is_some() { "" } else { self.why });
        let mut set =
            |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
        if let Some(grpc_status) = grpc_status {
            set("content-type", "application/grpc");
            set("grpc-status", grpc_status);
            set("grpc-message", self.why);
        } else {
            set("content-type", "text/plain");
            if self.status == StatusCode::SERVICE_UNAVAILABLE {
                set("retry-after", "1");
            }
            *response.status_mut() = self.status;
        }
        response
    }
}
