classes: "5"
