//! `ImageService`.

use anyhow::{Context, Result};
use base64::Engine;
use davit_image::{Credentials, Login, Reference};
use davit_proto::cri::image_service_server::ImageService;
use davit_proto::cri::*;
use tonic::{Request, Response};

use super::listing::Listing;
use super::stats::filesystem_usage;
use super::{Cri, verbose};
use crate::api::{Items, Reply, reply, status_of};
use crate::fault::{Code, WithCode};
use crate::node;
use crate::task::detached;

#[tonic::async_trait]
impl ImageService for Cri {
    /// Unlike other changes, a pull ends when its caller gives up. The store undoes what it had begun.
    async fn pull_image(&self, request: Request<PullImageRequest>) -> Reply<PullImageResponse> {
        let (node, request) = (self.node, request.into_inner());
        let reference =
            name(request.image).parse::<Reference>().map_err(|error| status_of(error.into()))?;
        let login = login(request.auth.unwrap_or_default())
            .code(Code::InvalidArgument)
            .map_err(status_of)?;
        let pod = request.sandbox_config.and_then(|config| config.metadata).unwrap_or_default();
        // The pull is for the latest attempt, whichever the request names.
        let tracer = node.traces.find(|trace| {
            PodSandboxMetadata { attempt: pod.attempt, ..trace.metadata.clone() } == pod
        });
        let (store, namespace) = (&node.storage.images, Some(&*pod.namespace));
        let purpose = node::Purpose::Run(namespace.filter(|namespace| !namespace.is_empty()));
        let image = node::pull(store, purpose, &reference, &login, tracer, Box::new(drop)).await;
        reply(image.map(|image| PullImageResponse { image_ref: image.id.to_string() }))
    }

    async fn list_images(&self, request: Request<ListImagesRequest>) -> Reply<ListImagesResponse> {
        let request = request.into_inner();
        Ok(Response::new(ListImagesResponse { images: self.images(request.filter) }))
    }

    type StreamImagesStream = Items<StreamImagesResponse>;

    async fn stream_images(
        &self,
        request: Request<StreamImagesRequest>,
    ) -> Reply<Self::StreamImagesStream> {
        let request = request.into_inner();
        Ok(Response::new(
            Listing::from_memory(self.images(request.filter).into_iter())
                .batches(|images| StreamImagesResponse { images }),
        ))
    }

    /// A missing image is no error.
    async fn image_status(
        &self,
        request: Request<ImageStatusRequest>,
    ) -> Reply<ImageStatusResponse> {
        let request = request.into_inner();
        let store = &self.node.storage.images;
        let image = store.find(&name(request.image));
        let mut info = verbose::Info::new();
        if let Some(image) = image.clone().filter(|_| request.verbose) {
            let id = image.id.clone();
            let show = move |whole| verbose::info(true, || verbose::image(whole, &image));
            let shown = store.show_configuration(&id, show).await;
            info = shown.map_err(|error| status_of(error.into()))?;
        }
        Ok(Response::new(ImageStatusResponse { image: image.map(describe), info }))
    }

    async fn remove_image(
        &self,
        request: Request<RemoveImageRequest>,
    ) -> Reply<RemoveImageResponse> {
        let (store, name) = (&self.node.storage.images, name(request.into_inner().image));
        let removed = detached(async move { Ok(store.remove(&name).await?) }).await;
        reply(removed.map(|()| RemoveImageResponse {}))
    }

    async fn image_fs_info(&self, _: Request<ImageFsInfoRequest>) -> Reply<ImageFsInfoResponse> {
        let usage = self.node.storage.images.usage();
        let image_filesystems =
            vec![filesystem_usage(self.node, davit_linux::clock::now(), usage.bytes, usage.inodes)];
        Ok(Response::new(ImageFsInfoResponse {
            image_filesystems,
            container_filesystems: Vec::new(),
        }))
    }
}

impl Cri {
    fn images(&self, filter: Option<ImageFilter>) -> Vec<Image> {
        let images = match name(filter.and_then(|filter| filter.image)).as_str() {
            "" => self.node.storage.images.list(),
            name => self.node.storage.images.find(name).into_iter().collect(),
        };
        images.into_iter().map(describe).collect()
    }
}

fn name(spec: Option<ImageSpec>) -> String {
    spec.unwrap_or_default().image
}

/// The kubelet checks `runAsNonRoot` against the uid, and refuses a name.
fn describe(image: davit_image::Image) -> Image {
    let user = image.config.user.split(':').next().unwrap_or_default();
    let uid = user.parse().ok().map(|value| Int64Value { value });
    // An earlier release stored users of any length, and one such would break the whole list.
    let shown = &user[..user.floor_char_boundary(1024)];
    Image {
        id: image.id.to_string(),
        username: if uid.is_some() { String::new() } else { shown.into() },
        uid,
        spec: Some(ImageSpec { image: image.id.to_string(), ..Default::default() }),
        size: image.size,
        pinned: image.pinned,
        repo_tags: image.tags,
        repo_digests: image.digests,
    }
}

fn login(auth: AuthConfig) -> Result<Login> {
    let credentials = if !auth.username.is_empty()
        && (!auth.password.is_empty() || auth.identity_token.is_empty())
    {
        Credentials::Password { username: auth.username, password: auth.password }
    } else if !auth.identity_token.is_empty() {
        Credentials::IdentityToken(auth.identity_token)
    } else if !auth.auth.is_empty() {
        let decoded = base64::prelude::BASE64_STANDARD
            .decode(auth.auth.trim())
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok());
        let (username, password) = decoded
            .as_ref()
            .and_then(|text| text.split_once(':'))
            .context("`auth` is not user:password in base64")?;
        Credentials::Password {
            username: username.into(),
            password: password.trim_end_matches('\0').into(),
        }
    } else if !auth.registry_token.is_empty() {
        Credentials::RegistryToken(auth.registry_token)
    } else {
        Credentials::Anonymous
    };
    Ok(Login { credentials, server: Some(auth.server_address).filter(|server| !server.is_empty()) })
}
