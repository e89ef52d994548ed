# Copy this to /etc/crictl.yaml, and crictl talks to davit.
runtime-endpoint: unix:///run/davit/davit.sock
image-endpoint: unix:///run/davit/davit.sock
timeout: 10
