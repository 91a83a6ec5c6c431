"""What the dashboard is asked, how that is answered, and where the answers are kept. It knows no Streamlit."""
