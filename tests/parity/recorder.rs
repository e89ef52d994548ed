//! Endpoints in front of the registry, which note every request that reaches them.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use davit_tests::registry::ADDRESS;

/// What an endpoint wants before it answers.
#[derive(Clone, Copy)]
pub enum Guard {
    Open,
    Password,
    /// It is its own token service, at `/token`.
    Token,
    /// It has nothing.
    Empty,
}

pub struct Request {
    pub endpoint: &'static str,
    pub method: String,
    pub path: String,
    /// Of the query and of a form.
    pub parameters: BTreeMap<String, String>,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Vec<Request>>>);

impl Recorder {
    /// Returns the new endpoint's URL.
    pub fn endpoint(&self, name: &'static str, guard: Guard) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (recorder, own) = (self.clone(), url.clone());
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                let Some(request) = read(name, &connection) else { continue };
                let answer = answer(&request, guard, &own);
                recorder.0.lock().unwrap().push(request);
                let _ = connection.write_all(&answer);
            }
        });
        url
    }

    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// `None` if the client sends no request.
fn read(endpoint: &'static str, connection: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(connection);
    let mut head = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = head.next()?;
    let [method, target, _] = first.split(' ').collect::<Vec<_>>()[..] else { return None };
    let header = |line: String| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
    };
    let headers: BTreeMap<String, String> = head.filter_map(header).collect();
    let (length, mut form) =
        (headers.get("content-length").map_or(0, |length| length.parse().unwrap()), String::new());
    reader.take(length).read_to_string(&mut form).unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let parameters = [query, &form]
        .into_iter()
        .flat_map(|text| form_urlencoded::parse(text.as_bytes()).into_owned());
    Some(Request {
        endpoint,
        method: method.into(),
        path: path.into(),
        parameters: parameters.collect(),
        headers,
    })
}

fn answer(request: &Request, guard: Guard, own: &str) -> Vec<u8> {
    let reply = |status: &str, body: &str| {
        format!(
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .into()
    };
    let challenge =
        |what: &str| reply(&format!("401 Unauthorized\r\nWWW-Authenticate: {what}"), "");
    let login = request.headers.get("authorization").map_or("", String::as_str);
    match guard {
        Guard::Empty => reply("404 Not Found", ""),
        Guard::Password if !login.starts_with("Basic ") => challenge("Basic realm=\"test\""),
        Guard::Token if request.path == "/token" => {
            reply("200 OK", r#"{"token":"T","access_token":"T"}"#)
        }
        Guard::Token if login != "Bearer T" => {
            challenge(&format!("Bearer realm=\"{own}/token\",service=\"test\""))
        }
        _ => {
            let (mut registry, mut answer) = (TcpStream::connect(ADDRESS).unwrap(), Vec::new());
            let Request { method, path, headers, .. } = request;
            let accept = headers.get("accept").map_or("*/*", String::as_str);
            write!(registry, "{method} {path} HTTP/1.1\r\nHost: test\r\nAccept: {accept}\r\nConnection: close\r\n\r\n").unwrap();
            registry.read_to_end(&mut answer).unwrap();
            answer
        }
    }
}
