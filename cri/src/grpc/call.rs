//! One call as the log and the metrics see it: its name, its subject, its code and its time.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{HeaderMap, Request, Uri};
use tonic::body::Body;
use tonic::{Code, Status};

use crate::metrics;

/// It is reported when it is dropped, so a call whose client gave up counts too.
pub struct Call {
    uri: Uri,
    began: Instant,
    id: Arc<OnceLock<Option<String>>>,
    status: Status,
}

impl Call {
    pub fn begin(request: Request<Incoming>) -> (Self, Request<Body>) {
        metrics::begin_call();
        let call = Self {
            uri: request.uri().clone(),
            began: Instant::now(),
            id: Arc::default(),
            status: Status::cancelled("the client gave up"),
        };
        let id = call.id.clone();
        let request = request.map(|body| {
            Body::new(body.map_frame(move |frame| {
                id.get_or_init(|| leading_id(frame.data_ref()?));
                frame
            }))
        });
        (call, request)
    }

    /// A failure is in the headers.
    pub fn end(mut self, headers: &HeaderMap) {
        self.status = Status::from_header_map(headers).unwrap_or_else(|| Status::ok(""));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (code, time) = (self.status.code(), self.began.elapsed());
        let call = self.uri.path().rsplit('/').next().unwrap_or_default();
        metrics::end_call(call, code, time);

        let is_runtime = self.uri.path().starts_with("/runtime.v1.RuntimeService/");
        let id = self.id.get().and_then(Option::as_deref).filter(|_| is_runtime);
        let is_about_pod =
            call.contains("Pod") || matches!(call, "CreateContainer" | "PortForward");
        let (pod, container) = if is_about_pod { (id, None) } else { (None, id) };
        let error = Some(self.status.message()).filter(|_| code != Code::Ok);
        // Asking after what has gone is routine, and no warning.
        let is_routine = code == Code::NotFound && call != "PullImage";
        if code == Code::Ok || is_routine {
            tracing::debug!(call, pod, container, ?time, error, "call answered");
        } else {
            tracing::warn!(call, pod, container, ?code, error, "call failed");
        }
    }
}

/// Every CRI request about one pod or container has its id as field 1. On the wire that is
/// gRPC's five bytes of framing, the field's tag, its length and the digits.
fn leading_id(message: &[u8]) -> Option<String> {
    let [0, _, _, _, _, 0x0a, length @ 1..=64, rest @ ..] = message else { return None };
    let id = rest.get(..usize::from(*length))?;
    id.iter().all(u8::is_ascii_hexdigit).then(|| String::from_utf8_lossy(id).into_owned())
}
